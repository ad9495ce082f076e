apiVersion: 1
providers:
  - {name: clickscore, type: file, options: {path: /dashboards}}
