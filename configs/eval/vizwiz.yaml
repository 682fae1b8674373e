# Gurari et al., 2018.
name: VizWiz
data: lmms-lab/VizWiz-VQA
data_split: val
kind: vqa
instruction: |-
  When the provided information is insufficient, respond with 'Unanswerable'.
  Answer the question using a single word or phrase.
max_new_tokens: 2048
