# FGCNN on KuaiRand-Pure. README.md, beside this file, says where to get the data.
name: kuairand_fgcnn
data:
  train: data/kuairand/train.csv.gz
  valid: data/kuairand/valid.csv.gz
  test: data/kuairand/test.csv.gz
  label: is_click
  time: time_ms
entities:
  user: {key: user_id, table: data/kuairand/users.csv.gz}
  video: {key: video_id, table: data/kuairand/videos.csv.gz}
# The log's other columns, such as play_time_ms and is_like, are known only after the impression.
context:
  user_id: category
  tab: category
  user.user_active_degree: category
  user.is_live_streamer: category
  user.is_video_author: category
  user.follow_user_num_range: category
  user.fans_user_num_range: category
  user.friend_user_num_range: category
  user.register_days_range: category
  user.onehot_feat0: category
  user.onehot_feat1: category
  user.onehot_feat2: category
  user.onehot_feat3: category
  user.onehot_feat4: category
  user.onehot_feat5: category
  user.onehot_feat6: category
  user.onehot_feat7: category
  user.onehot_feat8: category
  user.onehot_feat9: category
  user.onehot_feat10: category
  user.onehot_feat11: category
  user.onehot_feat12: category
  user.onehot_feat13: category
  user.onehot_feat14: category
  user.onehot_feat15: category
  user.onehot_feat16: category
  user.onehot_feat17: category
  user.follow_user_num: number
  user.fans_user_num: number
  user.friend_user_num: number
  user.register_days: number
candidate:
  video_id: category
  video.author_id: category
  video.video_type: category
  video.upload_dt: category
  video.upload_type: category
  video.server_width: category
  video.server_height: category
  video.music_id: category
  video.music_type: category
  video.video_duration: number
  video.tag: {type: list, separator: ","}
model: {type: fgcnn}
