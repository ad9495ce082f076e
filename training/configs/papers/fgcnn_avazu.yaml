# The FGCNN paper's run on Avazu (40 million rows).
# Not run at this size: ../README.md says how it differs from the paper.
name: fgcnn_avazu
data:
  train: ../data/avazu_full/train.gz
  label: click
context:
  hour: category
  C1: category
  banner_pos: category
  site_id: category
  site_domain: category
  site_category: category
  app_id: category
  app_domain: category
  app_category: category
  device_id: category
  device_ip: category
  device_model: category
  device_type: category
  device_conn_type: category
# Avazu does not say what C14 to C21 are; they are taken to describe the ad.
candidate:
  C14: category
  C15: category
  C16: category
  C17: category
  C18: category
  C19: category
  C20: category
  C21: category
model: {type: fgcnn, dim: 20, channels: [38, 40, 42, 44], kernel: 9, new_maps: 3, mlp: [4096, 2048], dropout: 0, classifier: ipnn}
training: {batch_size: 2000, min_count: 20}
