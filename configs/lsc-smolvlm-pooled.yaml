# LoRA on 26,880 six-shot episodes, in minutes on a CPU: each image is one cached token. For `frism train`.
method: lsc
vlm: HuggingFaceTB/SmolVLM-256M-Instruct
llm_tuning: lora
lora_rank: 8
lora_alpha: 8
as_adapter: true

data: bongard:train:600
split_images: false
pool_images: true
bare_prompt: true
queries: 8
counterbalance: true
batch_size: 32
warmup: 0.04
stages:
  # This model must first learn to compare images at all. Its loss is flat for some 60 steps, so the rate is held.
  - {copy_query: true, episodes: 3200, learning_rate: 2e-3, hold: 0.9}
  - {episodes: 10240, learning_rate: 1e-3, hold: 0.3}
