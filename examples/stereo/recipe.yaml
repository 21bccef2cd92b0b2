source: weights/stereo.pth
trust_pickle: true
root: .
set: {args.max_disp: 192, args.valid_iters: 8}
inputs:
  left: 1,3,height=608,width=960
  right: 1,3,height=608,width=960
multiple_of: {height: 32, width: 32}
scale: 255
output_names: disp
target: tensorrt
opset: 17
file_name: stereo.onnx
side_file:
  name: onnx.yaml
  attributes: args
  sizes: {image_size: [height, width]}
out: stereo.truecast
