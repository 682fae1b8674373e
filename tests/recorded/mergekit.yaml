# Recipes in mergekit's format, on the models of tests/test_mergekit.py.
linear:
  merge_method: linear
  models:
    - {model: a, parameters: {weight: [1, 0.2, 0.7]}}
    - {model: b, parameters: {weight: 0.5}}
linear, not normalised, with a base_model:
  merge_method: linear
  base_model: base
  models: [{model: a, parameters: {weight: 0.9}}]
  parameters: {weight: 0.3, normalize: false}
task_arithmetic, with filters that fall through:
  merge_method: task_arithmetic
  base_model: base
  models:
    - model: base
    - {model: a, parameters: {weight: [{filter: mlp, value: [0, 1]}, {filter: layers.1., value: -2}]}}
    - {model: b, parameters: {weight: [{filter: "*", value: 0.25}]}}
  parameters: {weight: 0.6, lambda: [{filter: norm, value: 0.5}], normalize: true}
ties:
  merge_method: ties
  base_model: base
  models:
    - {model: a, parameters: {weight: 0.6, density: [1, 0.4, 0.05]}}
    - {model: b, parameters: {weight: 0.3}}
  parameters: {density: 0.5, lambda: 0.8, int8_mask: true}
ties, rescaled:
  merge_method: ties
  base_model: base
  models: [{model: a}, {model: b}]
  parameters: {weight: 1, density: 0.3, rescale: true, normalize: false}
breadcrumbs:
  merge_method: breadcrumbs
  base_model: base
  models: [{model: a, parameters: {density: 0.9, gamma: 0.3}}, {model: b, parameters: {density: 0.1}}]
  parameters: {weight: 0.5}
breadcrumbs_ties:
  merge_method: breadcrumbs_ties
  base_model: base
  models: [{model: a}, {model: b}]
  parameters: {weight: 0.5, density: 0.6, gamma: 0.1}
dare_ties, at the default density:
  merge_method: dare_ties
  base_model: base
  models: [{model: a, parameters: {weight: 0.7}}, {model: b, parameters: {weight: 0.2}}]
della, at the default density:
  merge_method: della
  base_model: base
  models: [{model: a, parameters: {weight: 0.7}}, {model: b, parameters: {weight: 0.2}}]
slerp, as one slice:
  merge_method: slerp
  base_model: b
  slices:
    - sources: [{model: a, layer_range: [0, 4]}, {model: b, layer_range: [0, 4]}]
  parameters:
    t: [{filter: self_attn, value: [0, 0.5, 0.3, 0.7, 1]}, {value: 0.4}]
model_stock:
  merge_method: model_stock
  base_model: base
  models: [{model: a}, {model: b}]
