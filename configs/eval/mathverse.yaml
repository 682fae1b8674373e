# Zhang et al., 2024. Published scores have an LLM judge; ours come from rules.
name: MathVerse_MINI
data: CaraJ/MathVerse-lmmseval
data_config: testmini
data_split: testmini
fields: {question: query_cot, group: problem_index}  # A problem has five versions.
max_new_tokens: 2048
