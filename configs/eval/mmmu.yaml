# Yue et al., 2024. With VLMEvalKit's file, set data_split=validation: it holds the dev split too.
name: MMMU_DEV_VAL
data: lmms-lab/MMMU
data_split: validation
max_new_tokens: 2048
