# Liu et al., 2024.
name: MMBench_DEV_EN
data: lmms-lab/MMBench
data_config: en
data_split: dev
kind: choice
circular: true
max_new_tokens: 2048
