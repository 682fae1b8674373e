# Li et al., 2023.
name: POPE
data: lmms-lab/POPE
data_split: test
kind: yes_no
instruction: Answer the question using a single word or phrase.
max_new_tokens: 2048
