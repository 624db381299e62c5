import { drawChart } from "./chart.js";
import { count, duration, element, fillTable, percent } from "./dom.js";

const REFRESH_MS = 1000;
const byId = (id) => document.getElementById(id);
const verdictOf = (isGood, text) => element("span", isGood ? "good" : "bad", text);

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

const WORKER_COLUMNS = [
  ["Worker", (w) => w.worker],
  ["Rank", (w) => w.dp_rank],
  ["Role", (w) => w.role],
  ["State", (w) => verdictOf(w.state === "ready", w.state)],
  ["Index", indexState],
  ["Traffic", (w) => percent(w.traffic_share)],
  ["Active", (w) => count(w.active_requests)],
  ["Waiting", (w) => count(w.waiting_requests)],
  ["Prefill tokens", (w) => count(w.queued_prefill_tokens)],
  ["KV in use", (w) => bar(percent(w.kv_usage), w.kv_usage)],
  ["Cached blocks", (w) => bar(count(w.cached_blocks), w.capacity_blocks ? w.cached_blocks / w.capacity_blocks : 0)],
];

function showHealth(isGood, label, problem) {
  byId("health").className = `badge ${isGood ? "good" : "bad"}`;
  byId("health").textContent = label;
  byId("problem").hidden = !problem;
  byId("problem").textContent = problem;
}

function show({ pool, policy, models, status, workers, timeline }) {
  const health = status.cache_routing;
  byId("pool").textContent = [`pool ${pool}`, `policy ${policy}`, ...models].join(" · ");
  if (!status.ready) showHealth(false, "Not ready", "");
  else if (health.ok && status.cache_room?.ok === false) showHealth(false, status.cache_room.reason, status.cache_room.message);
  else showHealth(health.ok, health.ok ? "Cache routing is exact" : health.reason, health.message);
  byId("hit-rate").textContent = percent(status.actual_hit_rate);
  byId("ttft").textContent = duration(status.ttft_mean_ms);
  byId("rate").textContent = status.requests_per_second.toFixed(1);
  byId("in-flight").textContent = count(status.in_flight_requests);
  byId("queued").textContent = count(status.queued_requests);
  byId("working-set").textContent = percent(status.working_set);
  drawChart(byId("hit-chart"), timeline, { actual: "actual_hit_rate", predicted: "predicted_hit_rate" }, percent, 1);
  drawChart(byId("ttft-chart"), timeline, { mean: "ttft_mean_ms", p90: "ttft_p90_ms" }, duration);
  drawChart(byId("queue-chart"), timeline, { "in flight": "in_flight_requests", queued: "queued_requests" }, count);
  fillTable(byId("workers"), WORKER_COLUMNS, workers);
}

async function refresh() {
  try {
    const reply = await fetch("dashboard/state", { signal: AbortSignal.timeout(5000) });
    show(await reply.json());
  } catch {
    showHealth(false, "No answer", "The router does not answer. These are the last figures it gave.");
  }
  setTimeout(refresh, REFRESH_MS);
}

const REASONS = {
  cost: "it has the lowest cost",
  load: "it is the least loaded, and the cache was not considered",
  scoring_failed: "the policy failed and it is the least loaded",
  session: "the session is bound to it",
  response: "it holds the previous response",
};

function showRoute(route) {
  const prefill = route.prefill ? ` Prefill runs on ${route.prefill.worker}.` : "";
  byId("verdict").textContent =
    `To ${route.worker}, because ${REASONS[route.reason]}. ` +
    `It holds ${percent(route.prefix_hit_rate)} of the ${count(route.prompt_tokens)} prompt tokens.${prefill}`;
  const number = (value) => value.toLocaleString("en", { maximumFractionDigits: 2 });
  const terms = Object.keys(route.candidates[0].terms);
  const columns = [
    ["Worker", (c) => c.worker],
    ["Rank", (c) => c.dp_rank],
    ["Cached tokens", (c) => count(c.cached_tokens)],
    ...terms.map((term, n) => [`${n ? "+ " : ""}${term.replaceAll("_", " ")}`, (c) => number(c.terms[term])]),
    ["= Cost", (c) => number(c.cost)],
  ];
  const isChosen = (c) => c.worker === route.worker && c.dp_rank === route.dp_rank;
  const cheapestFirst = route.candidates.toSorted((a, b) => a.cost - b.cost || isChosen(b) - isChosen(a));
  fillTable(byId("candidates"), columns, cheapestFirst, (c) => (isChosen(c) ? "chosen" : ""));
}

async function explain(event) {
  event.preventDefault();
  const text = byId("request").value;
  const isBody = text.trimStart().startsWith("{");
  const body = isBody ? text : JSON.stringify({ messages: [{ role: "user", content: text }] });
  const path = isBody ? byId("path").value : "";
  try {
    const reply = await fetch(path ? `route?path=${path}` : "route", { method: "POST", body });
    const answer = await reply.json();
    if (!reply.ok) throw new Error(answer.error.message);
    showRoute(answer);
  } catch (error) {
    byId("verdict").replaceChildren(verdictOf(false, error.message));
    byId("candidates").replaceChildren();
  }
}

byId("explain").addEventListener("submit", explain);
refresh();
