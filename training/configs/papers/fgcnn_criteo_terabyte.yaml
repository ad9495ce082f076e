# The FGCNN paper's run on Criteo's daily logs: days 6 to 12 train, and day 13 tests.
# Not run at this size: ../README.md says how it differs from the paper.
name: fgcnn_criteo_terabyte
data:
  train: ["../data/criteo_terabyte/day_[6-9].gz", "../data/criteo_terabyte/day_1[0-2].gz"]
  test: ../data/criteo_terabyte/day_13.gz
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
model: {type: fgcnn, dim: 20, channels: [38, 40, 42, 44], kernel: 9, new_maps: 3, mlp: [4096, 2048], dropout: 0, classifier: ipnn}
training: {batch_size: 2000, min_count: 20, negative_rate: 0.035}
