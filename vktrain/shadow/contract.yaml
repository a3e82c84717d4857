format: 1
sha256: d9e1ff6df364e330f04f683f6182392f907eed513f96e7e2e4f42637d79c1c67
alarm: {value: 3.0, reason: x}
slope_standard_errors: {value: 5.0, reason: x}
few_elements: {value: 4.0, reason: x}
uninformative_error: {value: 0.25, reason: x}
floors:
  float64: {value: 1.0e-12, reason: x}
  float32: {value: 1.0e-5, reason: x}
  float16: {value: 1.2e-4, reason: x}
  bfloat16: {value: 1.0e-3, reason: x}
limits:
  op: {size: 2.5, peak: 5, bias: 0.3, reason: x}
  op.linear: {size: 1.25, peak: 3, bias: 0.2, reason: x}
  block: {size: 2.5, peak: 5, bias: 0.5, reason: x}
  step: {size: 4, peak: 8, bias: 3, reason: x}
  reduce: {size: 4, peak: 8, bias: 1, reason: x}
  update: {size: 2, peak: 4, bias: 1, floor: 1.0e-4, reason: x}
  replicas: {size: 1, peak: 1, bias: 1, reason: x}
