# How likely the right number is, straight after the question.
task: gsm8k_likelihood
dataset_path: json
dataset_kwargs: {data_files: {test: gsm8k.jsonl}}
test_split: test
output_type: loglikelihood
doc_to_text: "Question: {{question}}\nThe answer is"
doc_to_target: " {{answer.split('#### ')[-1]}}."
metric_list:
  - {metric: perplexity, aggregation: perplexity, higher_is_better: false}
  - {metric: acc, aggregation: mean, higher_is_better: true}
