# FRISM on small public models, sized for a few minutes on two CPU cores.
# The donor is an instruction-tuned model, not a reasoning one: this shows the machinery at work.
vlm: HuggingFaceTB/SmolVLM-256M-Instruct
donor: HuggingFaceTB/SmolLM2-135M-Instruct
base: HuggingFaceTB/SmolLM2-135M

kl_budget: 0.05

examples: 144
held_out: 0.3
max_new_tokens: 40
steps: 20
batch_size: 3

split_images: false
max_pixels: 262144
