# iGVLM on a CPU: the last two blocks of SmolVLM's tower learn to follow questions on generated scenes.
method: igvlm
vlm: HuggingFaceTB/SmolVLM-256M-Instruct
text_encoder: google/siglip-base-patch16-224
blocks: 2

data: quadrants:train:400
hide_choices: true  # This model cannot tie a letter to an option.
split_images: false
cache_tower: true
batch_size: 4
learning_rate: 2e-4
modulation_learning_rate: 2e-5  # At 2e-4 the modulation damages the tower's features.
