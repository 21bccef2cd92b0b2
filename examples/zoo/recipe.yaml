source: timm:resnet18.a1_in1k
target: executorch-openvino
device: cpu
precision: [fp32, int8]
data: images
calibration_samples: 300
eval: {batch_size: 8}
bench: {warmup: 10, iterations: 100}
out: zoo.truecast
