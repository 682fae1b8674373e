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
  # This model must first learn to compare two images at all. Its loss is flat for some 50 steps, so the rate is held.
  - {copy_query: true, steps: 88, learning_rate: 2e-3, warmup: 0.06, hold: 0.65}
  - {contrastive: 0.4, steps: 44, learning_rate: 3e-4}
