# iGVLM on a CPU: the last two blocks of SmolVLM's tower learn to follow questions on generated scenes.
method: igvlm
vlm: HuggingFaceTB/SmolVLM-256M-Instruct
text_encoder: google/siglip-base-patch16-224
blocks: 2
guided_by: first_line

data: quadrants:train:250
split_images: false
cache_tower: true
batch_size: 4
learning_rate: 1e-4
