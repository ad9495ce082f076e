# FGCNN on Avazu. README.md, beside this file, says where to get the data.
name: avazu_fgcnn
data:
  train: data/avazu/train.csv.gz
  valid: data/avazu/valid.csv.gz
  test: data/avazu/test.csv.gz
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
model: {type: fgcnn}
