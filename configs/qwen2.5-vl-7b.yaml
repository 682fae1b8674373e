# The FRISM paper's 7B pair. The donor's base is Qwen2.5-Math, which is not the VLM's.
# These settings are untuned, and have not been run on the real models. Pass your own images with --data.
vlm: Qwen/Qwen2.5-VL-7B-Instruct
donor: deepseek-ai/DeepSeek-R1-Distill-Qwen-7B
base: Qwen/Qwen2.5-Math-7B

kl_budget: 0.05

examples: 1024
max_new_tokens: 96
steps: 150
batch_size: 4
max_length: 1024

max_pixels: 401408  # At most 512 tokens an image.
