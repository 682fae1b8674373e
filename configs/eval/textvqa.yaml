# Singh et al., 2019.
name: TextVQA_VAL
data: lmms-lab/textvqa
data_split: validation
kind: vqa
instruction: Answer the question using a single word or phrase.
max_new_tokens: 2048
