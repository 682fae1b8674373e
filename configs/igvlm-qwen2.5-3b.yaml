# The iGVLM paper's two stages on Qwen2.5-3B, with LLaVA-1.5's data, which you download. It has not been run.
method: igvlm
vision_tower: openai/clip-vit-large-patch14-336
text_encoder: openai/clip-vit-large-patch14-336
llm: Qwen/Qwen2.5-3B-Instruct
train_projector: true
max_length: 2048

stages:
  - data: llava/blip_laion_cc_sbu_558k.json
    images: llava/pretrain-images
    learning_rate: 6e-4
    batch_size: 256
    accumulate: 4
  - data: llava/llava_v1_5_mix665k.json
    images: llava/images
    llm_tuning: full
    learning_rate: 2e-5
    batch_size: 128
    accumulate: 2
