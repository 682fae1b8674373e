# Chen et al., 2024.
name: MMStar
data: Lin-Chen/MMStar
data_split: val
kind: choice
instruction: Answer with the option's letter from the given choices directly.
max_new_tokens: 2048
