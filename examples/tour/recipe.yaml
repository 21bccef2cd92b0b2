source: model.py:Net
checkpoint: weights/last.ckpt
config: weights/train.yaml:model
inputs: x:batch=1..16,3,32,32
data: images
out: bundles.truecast
jobs:
  scores: {precision: [fp32, w8], judge_as: logits, bench: {iterations: 20}}
  vectors: {wrap: "model.py:embed", target: openvino}
