# The donor is our choice: we do not know the paper's at this size.
# These settings are untuned, and have not been run on the real models. Pass your own images with --data.
vlm: Qwen/Qwen2.5-VL-32B-Instruct
donor: deepseek-ai/DeepSeek-R1-Distill-Qwen-32B
base: Qwen/Qwen2.5-32B

kl_budget: 0.05

examples: 1024
max_new_tokens: 96
steps: 150
batch_size: 16
max_length: 2048

max_pixels: 1003520  # At most 1,280 tokens an image.
