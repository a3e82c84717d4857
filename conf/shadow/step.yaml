mode: "step"
