# The donor is our choice: we do not know the paper's for this VLM.
# These settings are untuned, and have not been run on the real models. Pass your own images with --data.
vlm: OpenGVLab/InternVL3-8B-hf
donor: deepseek-ai/DeepSeek-R1-Distill-Qwen-7B
base: Qwen/Qwen2.5-Math-7B

kl_budget: 0.05

examples: 1024
max_new_tokens: 96
steps: 150
batch_size: 4
max_length: 2048

max_pixels: 802816  # At most four tiles and a thumbnail: 1,280 tokens.
