# As lsc-smolvlm, with the drills that this small model needs. For `frism train`.
method: lsc
vlm: HuggingFaceTB/SmolVLM-256M-Instruct
llm_tuning: lora
lora_rank: 8
lora_alpha: 8
as_adapter: true

data: bongard:train:160
shots: 1
episodes: 1000
counterbalance: true
split_images: false
cache_tower: true
batch_size: 4
stages:
  - {copy_query: true, steps: 160, learning_rate: 2e-3}  # This model must first learn to compare two images at all.
  - {contrastive: 0.4, steps: 60, learning_rate: 3e-4}
