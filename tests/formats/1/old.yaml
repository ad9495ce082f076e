name: old
data: {train: log.csv, label: click}
entities:
  shop: {key: shop, table: shops.csv}
context:
  hour: timestamp
candidate:
  city: category
  tags: list
  shop.size: category
model: {type: lr}
training: {epochs: 3, learning_rate: 0.05}
