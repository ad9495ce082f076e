name: old
data: {train: log.csv, label: click, time: time, weight: weight, negative_rate: 0.5, conversion: bought, conversion_delay: 20s}
history: {delay: 5s, map_size: 3, max_age: 36500d}
context:
  user: category
  place: category
  likes: {type: list, separator: '|'}
  user_count: {type: impressions, by: user}
  user_rate: {type: click_rate, by: user, window: 20s}
  place_rate:
    type: click_rate
    by: [user, place]
  clicked: {type: clicked, by: user, of: ad, max_length: 3}
  clicked_topics: {type: clicked, by: user, of: topic, max_length: 4, window: 30s}
candidate:
  ad: category
  topic: category
  tags: {type: list, separator: '|'}
  price:
    type: number
    buckets: [2.0, 5.0]
  ad_rate: {type: click_rate, by: ad}
  ad_count: {type: impressions, by: ad, window: 15s}
  tag_rate: {type: click_rate, by: tags}
  seen:
    type: impressions
    by: [user, ad]
    window: 40s
  user_tag_rate:
    type: click_rate
    by: [tags, user]
  user_price_count:
    type: impressions
    by: [user, price]
  place_ad_count:
    type: impressions
    by: [place, ad]
  like_count:
    type: impressions
    by: [likes, topic]
  topic_clicks:
    type: clicked
    by: [user, topic]
    of: ad
    max_length: 2
  ad.title: {type: vector, size: 3}
  interest:
    type: attention
    over: [clicked, clicked_topics]
    query: [ad, topic]
model:
  type: xdeepfm
  dim: 2
  cin: [2, 2]
  mlp: [4]
entities:
  ad: {key: ad, table: ads.csv}
training: {epochs: 3, learning_rate: 0.03, buckets: 4}
