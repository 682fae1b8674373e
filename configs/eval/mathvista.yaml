# Lu et al., 2024. Published scores have an LLM extract the answers; ours come from rules.
name: MathVista_MINI
data: AI4Math/MathVista
data_split: testmini
fields: {question: query}
max_new_tokens: 2048
