source: model.py:Encoder
checkpoint: weights/checkpoint.pt
config: weights/config.yaml:encoder
args: {drop_path: 0}
input_names: pixel_values
output_names: embeddings
judge_as: embedding
opset: 17
data: sample
out: encoder.truecast
jobs:
  onnx:
    inputs: pixel_values:batch=1..16,3,448,448
    precision: [fp32, int8]
    bench: {warmup: 10, iterations: 100, batch_size: 1}
  tensorrt:
    inputs: pixel_values:batch=1..4..16,3,448,448
    target: tensorrt
    precision: [fp16, int8]
