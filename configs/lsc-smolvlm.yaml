# Alignment on a CPU: LoRA on SmolVLM's language model, with the next-token and the contrastive loss. For `frism train`.
method: lsc
vlm: HuggingFaceTB/SmolVLM-256M-Instruct
llm_tuning: lora
lora_rank: 8
lora_alpha: 8
contrastive: 0.4
as_adapter: true

data: bongard:train
shots: 2
episodes: 1000
split_images: false
cache_tower: true
steps: 200
batch_size: 4
learning_rate: 1e-3
