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

function waitingReasons({ queued_requests, waiting_for_room, ready_workers }) {
  const other = ready_workers ? "a busy worker" : "a worker to start";
  const reasons = [[waiting_for_room, "cache room"], [queued_requests - waiting_for_room, other]];
  return reasons.filter(([number]) => number).map(([number, why]) => `${count(number)} for ${why}`).join(", ");
}

function errorCauses(errors = {}) {
  const commonestFirst = Object.entries(errors).filter(([, number]) => number).sort((a, b) => b[1] - a[1]);
  return commonestFirst.map(([cause, number]) => `${CAUSES[cause] ?? cause} (${count(number)})`).join(", ");
}

const poolLink = (pool) => Object.assign(element("a", "", pool), { href: `?${new URLSearchParams({ pool })}` });
const POOL_COLUMNS = [
  ["Pool", (p) => (p.errors ? poolLink(p.pool) : p.pool)],
  ["Serving", (p) => element("span", p.serving.level, p.serving.label)],
  ["Cache", (p) => element("span", p.caching.level, p.caching.label)],
  ["Hit rate", (p) => percent(p.hit_rate)],
  ["Working set", (p) => percent(p.working_set)],
  ["First token", (p) => duration(p.ttft_mean_ms)],
  ["Waiting", (p) => waitingReasons(p) || count(p.queued_requests)],
  ["Requests", (p) => count(p.requests)],
  ["Failed", (p) => count(p.failed)],
  ["Errors", (p) => errorCauses(p.errors) || "–"],
  ["Model names", (p) => p.models.join(", ") || "–"],
];

function showAnswers({ serving, caching, advice }) {
  for (const [id, { level, label }] of [["serving", serving], ["health", caching]]) {
    byId(id).className = `answer ${level}`;
    say(id, label);
  }
  update(byId("advice"), ...(advice.length ? advice : ["Nothing."]).map((text) => element("li", "", text)));
}

function showFigures({ status, timeline, requests, failed }, row) {
  // A reply that is not streamed has no first token to time.
  const isWhole = status.ttft_mean_ms === null && timeline.at(-1)?.reply_mean_ms != null;
  say("hit-rate", percent(status.actual_hit_rate));
  say("working-set", percent(status.working_set));
  say("latency-name", isWhole ? "Time to a reply" : "Time to first token");
  say("latency-title", isWhole ? "Time to a whole reply" : "Time to first token");
  say("ttft", duration(isWhole ? timeline.at(-1).reply_mean_ms : status.ttft_mean_ms));
  say("requests", count(requests));
  say("rate", `${status.requests_per_second.toFixed(1)} a second, ${count(status.in_flight_requests)} in flight`);
  say("failed", count(failed));
  const causes = errorCauses(status.errors);
  say("errors", causes && `Errors, even if retried: ${causes}`);
  say("queued", count(status.queued_requests));
  say("waiting-why", waitingReasons(row));
  const latencies = isWhole ? { mean: "reply_mean_ms" } : { mean: "ttft_mean_ms", p90: "ttft_p90_ms" };
  drawChart(byId("hit-chart"), timeline, { actual: "actual_hit_rate", predicted: "predicted_hit_rate" }, percent, 1);
  drawChart(byId("ttft-chart"), timeline, latencies, duration);
  drawChart(byId("queue-chart"), timeline, { "in flight": "in_flight_requests", waiting: "queued_requests" }, count);
}

function show(state) {
  shown = state;
  showAnswers(state);
  const unrouted = errorCauses(state.unrouted_errors), isOnlyPool = state.pools.length === 1 && state.status;
  byId("models").hidden = isOnlyPool && !unrouted;
  fillTable(byId("pools"), POOL_COLUMNS, state.pools, (p) => p.pool, (p) => (p.pool === state.pool ? "chosen" : ""));
  say("unrouted", unrouted && `Refused before a model was chosen: ${unrouted}`);
  byId("details").hidden = !state.status;
  if (!state.status) return;
  const name = [`pool ${state.pool}`, `policy ${state.policy}`, ...state.models].join(" · ");
  say("pool", isOnlyPool ? name : "");
  say("chosen", isOnlyPool ? "" : `In detail: ${name}`);
  showFigures(state, state.pools.find((p) => p.pool === state.pool));
  const lost = state.lost.map((worker) => ({ worker, dp_rank: 0, state: "lost" }));
  const byName = (a, b) => (a.worker > b.worker) - (a.worker < b.worker);
  fillTable(byId("workers"), WORKER_COLUMNS, [...state.workers, ...lost].sort(byName), targetKey);
}

const NO_ANSWER = {
  serving: { level: "bad", label: "No answer" },
  caching: { level: "", label: "Unknown" },
  advice: ["The router does not answer. These are the last figures that it gave."],
};

async function refresh() {
  try {
    const reply = await fetch(`dashboard/state${location.search}`, { signal: AbortSignal.timeout(5000) });
    show(await reply.json());
  } catch {
    showAnswers(NO_ANSWER);
  }
  setTimeout(refresh, REFRESH_MS);
}

byId("explain").addEventListener("submit", (event) => {
  event.preventDefault();
  explain(shown.models[0], shown.policy);
});
refresh();
