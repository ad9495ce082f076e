// The k6 script behind `python -m load_tests.replay`: open-loop load, at one rate after another.
import http from "k6/http";
import { SharedArray } from "k6/data";
import exec from "k6/execution";
import { Rate, Trend } from "k6/metrics";

const bodies = new SharedArray("bodies", () => open(__ENV.BODIES).trim().split("\n"));
const [rates, seconds] = [JSON.parse(__ENV.RATES), Number(__ENV.SECONDS)];
const headers = { "Content-Type": "application/json" };
if (__ENV.CLICKSCORE_TOKEN) headers.Authorization = `Bearer ${__ENV.CLICKSCORE_TOKEN}`;
const byRate = (make) => Object.fromEntries(rates.map((rate, step) => [`at_${rate}`, make(rate, step)]));
const latency = byRate((rate) => new Trend(`latency_at_${rate}`));
const answered = byRate((rate) => new Rate(`answered_at_${rate}`));

export const options = {
  discardResponseBodies: true,
  summaryTrendStats: ["p(50)", "p(90)", "p(99)"],
  scenarios: byRate((rate, step) => ({
    executor: "constant-arrival-rate",
    rate,
    duration: `${seconds}s`,
    startTime: `${step * (seconds + 1)}s`,
    gracefulStop: "1s",
    preAllocatedVUs: Math.min(1000, 10 + Math.ceil(rate / 20)),
    maxVUs: 2000,
  })),
};

export default function () {
  const reply = http.post(`${__ENV.URL}/predict`, bodies[exec.scenario.iterationInTest % bodies.length], { headers });
  answered[exec.scenario.name].add(reply.status === 200);
  if (reply.status === 200) latency[exec.scenario.name].add(reply.timings.duration);
}

export function handleSummary(data) {
  return { [__ENV.SUMMARY]: JSON.stringify(data.metrics) };
}
