# The xDeepFM paper's run on the Criteo Kaggle set (45 million rows).
# Not run at this size: ../README.md says how it differs from the paper.
name: xdeepfm_criteo_kaggle
data:
  train: ../data/criteo_kaggle/train.txt
  label: label
  columns: [label, I1, I2, I3, I4, I5, I6, I7, I8, I9, I10, I11, I12, I13,
            C1, C2, C3, C4, C5, C6, C7, C8, C9, C10, C11, C12, C13,
            C14, C15, C16, C17, C18, C19, C20, C21, C22, C23, C24, C25, C26]
context:
  I1: number
  I2: number
  I3: number
  I4: number
  I5: number
  I6: number
  I7: number
  I8: number
  I9: number
  I10: number
  I11: number
  I12: number
  I13: number
  C1: category
  C2: category
  C3: category
  C4: category
  C5: category
  C6: category
  C7: category
  C8: category
  C9: category
  C10: category
  C11: category
  C12: category
  C13: category
candidate:
  C14: category
  C15: category
  C16: category
  C17: category
  C18: category
  C19: category
  C20: category
  C21: category
  C22: category
  C23: category
  C24: category
  C25: category
  C26: category
model: {type: xdeepfm, dim: 10, cin: [200, 200, 200], mlp: [400, 400], l2: 1.0e-4}
training: {batch_size: 4096, learning_rate: 1.0e-3}
