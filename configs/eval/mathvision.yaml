# Wang et al., 2024.
name: MathVision
data: MathLLMs/MathVision
data_split: test
instruction: Give the final answer, or its option's letter, in \boxed{}.
max_new_tokens: 2048
