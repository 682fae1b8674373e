# The FRISM paper's 3B pair.
# These settings are untuned, and have not been run on the real models. Pass your own images with --data.
vlm: Qwen/Qwen2.5-VL-3B-Instruct
donor: PowerInfer/SmallThinker-3B-Preview
base: Qwen/Qwen2.5-3B-Instruct

kl_budget: 0.05

examples: 1024
max_new_tokens: 96
steps: 150
batch_size: 4
max_length: 1024

max_pixels: 401408  # At most 512 tokens an image.
