import { drawChart } from "./chart.js";
import { byId, count, duration, element, fillTable, percent, targetKey, update } from "./dom.js";
import { explain } from "./explain.js";

const REFRESH_MS = 1000;
const CAUSES = {
  sick_worker: "sick worker",
  full_worker: "workers full",
  no_worker: "no worker",
  bad_request: "bad request",
  bad_client: "client's key or limit",
  router_limit: "router's limit",
  unclear: "unclear",
};
const verdictOf = (isGood, text) => element("span", isGood ? "good" : "bad", text);
const say = (id, text) => update(byId(id), text);
let shown = { models: [] };

function bar(text, share) {
  const progress = element("progress");
  progress.value = share;
  return element("span", "", text, progress);
}

function indexState(worker) {
  if (!worker.synced) return verdictOf(false, "not synced");
  if (!worker.complete) return verdictOf(false, "incomplete");
  return verdictOf(worker.routing === "exact", worker.routing);
}

const ifPresent = (cell) => (worker) => (worker.state === "lost" ? "–" : cell(worker));
const WORKER_COLUMNS = [
  ["Worker", (w) => w.worker],
  ["State", (w) => verdictOf(w.state === "ready", w.ejected_for ? `ejected: ${w.ejected_for}` : w.state)],
  ...[
    ["Rank", (w) => w.dp_rank],
    ["Role", (w) => w.role],
    ["Index", indexState],
    ["Traffic", (w) => percent(w.traffic_share)],
    ["Active", (w) => count(w.active_requests)],
    ["Waiting", (w) => count(w.waiting_requests)],
    ["Prefill tokens", (w) => count(w.queued_prefill_tokens)],
    ["KV in use", (w) => bar(percent(w.kv_usage), w.kv_usage)],
    ["Cached blocks", (w) => bar(count(w.cached_blocks), w.capacity_blocks ? w.cached_blocks / w.capacity_blocks : 0)],
  ].map(([title, cell]) => [title, ifPresent(cell)]),
];

const poolLink = (pool) => Object.assign(element("a", "", pool), { href: `?${new URLSearchParams({ pool })}` });
const POOL_COLUMNS = [
  ["Pool", (p) => poolLink(p.pool)],
  ["Models", (p) => p.models.join(", ")],
  ["Ready workers", (p) => verdictOf(p.ready_workers > 0 && !p.problem, p.problem ?? p.ready_workers)],
  ["Requests", (p) => count(p.requests)],
  ["Failed", (p) => count(p.failed)],
  ["Waiting", (p) => count(p.queued_requests)],
  ["Hit rate", (p) => percent(p.hit_rate)],
  ["Mean time to first token", (p) => duration(p.ttft_mean_ms)],
];

function showAnswers(serving, caching) {
  for (const [id, { level, label }] of [["serving", serving], ["health", caching]]) {
    byId(id).className = `answer ${level}`;
    say(id, label);
  }
  const advice = [...serving.advice, ...caching.advice];
  update(byId("advice"), ...(advice.length ? advice : ["Nothing."]).map((text) => element("li", "", text)));
}

function waitingReasons({ queued_requests, waiting_for_room }, workers) {
  const other = workers.some((w) => w.state === "ready") ? "a busy worker" : "a worker to start";
  const reasons = [[waiting_for_room, "cache room"], [queued_requests - waiting_for_room, other]];
  return reasons.filter(([number]) => number).map(([number, why]) => `${count(number)} for ${why}`);
}

function showFigures({ status, workers, timeline, requests, failed }) {
  // A reply that is not streamed has no first token to time.
  const isWhole = status.ttft_mean_ms === null && timeline.at(-1)?.reply_mean_ms != null;
  const errors = Object.entries(status.errors).filter(([, number]) => number);
  say("hit-rate", percent(status.actual_hit_rate));
  say("working-set", percent(status.working_set));
  say("latency-name", isWhole ? "Mean time to a whole reply" : "Mean time to first token");
  say("latency-title", isWhole ? "Time to a whole reply" : "Time to first token");
  say("ttft", duration(isWhole ? timeline.at(-1).reply_mean_ms : status.ttft_mean_ms));
  say("requests", count(requests));
  say("rate", `${status.requests_per_second.toFixed(1)} a second, ${count(status.in_flight_requests)} in flight`);
  say("failed", count(failed));
  const causes = errors.map(([cause, number]) => `${count(number)} ${CAUSES[cause] ?? cause}`);
  say("errors", causes.length ? `Errors, retried ones too: ${causes.join(", ")}` : "");
  say("queued", count(status.queued_requests));
  say("waiting-why", waitingReasons(status, workers).join(", "));
  const latencies = isWhole ? { mean: "reply_mean_ms" } : { mean: "ttft_mean_ms", p90: "ttft_p90_ms" };
  drawChart(byId("hit-chart"), timeline, { actual: "actual_hit_rate", predicted: "predicted_hit_rate" }, percent, 1);
  drawChart(byId("ttft-chart"), timeline, latencies, duration);
  drawChart(byId("queue-chart"), timeline, { "in flight": "in_flight_requests", waiting: "queued_requests" }, count);
}

function show(state) {
  shown = state;
  say("pool", [`pool ${state.pool}`, `policy ${state.policy}`, ...state.models].join(" · "));
  showAnswers(state.serving, state.caching);
  byId("models").hidden = state.pools.length < 2;
  fillTable(byId("pools"), POOL_COLUMNS, state.pools, (p) => p.pool, (p) => (p.pool === state.pool ? "chosen" : ""));
  showFigures(state);
  const lost = state.lost.map((worker) => ({ worker, dp_rank: 0, state: "lost" }));
  const byName = (a, b) => (a.worker > b.worker) - (a.worker < b.worker);
  fillTable(byId("workers"), WORKER_COLUMNS, [...state.workers, ...lost].sort(byName), targetKey);
}

function showNothing(label, cause) {
  showAnswers({ level: "bad", label, advice: [cause] }, { level: "", label: "Unknown", advice: [] });
}

async function refresh() {
  try {
    const reply = await fetch(`dashboard/state${location.search}`, { signal: AbortSignal.timeout(5000) });
    const state = await reply.json();
    if (reply.ok) show(state);
    else showNothing("Not serving", state.error.message);
  } catch {
    showNothing("No answer", "The router does not answer. These are the last figures that it gave.");
  }
  setTimeout(refresh, REFRESH_MS);
}

byId("explain").addEventListener("submit", (event) => {
  event.preventDefault();
  explain(shown.models[0], shown.policy);
});
refresh();
