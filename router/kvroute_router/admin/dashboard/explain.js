import { byId, count, element, fillTable, percent, targetKey } from "./dom.js";

const REASONS = {
  cost: "it has the lowest cost",
  load: "it is the least loaded, and the cache was not considered",
  scoring_failed: "the policy failed and it is the least loaded",
  session: "the session is bound to it",
  response: "it holds the previous response",
};
const POLICIES_IN_TOKENS = ["kv", "blocks"];
const ANTHROPIC_PARTS = ["tool_use", "tool_result", "thinking", "image"];
// A body, even one that has lost its opening brace.
const LIKE_JSON = /^\s*([{[]|"[^"]*"\s*:)/;

function parse(text) {
  try {
    return JSON.parse(text);
  } catch (error) {
    const place = /position|line/.test(error.message) ? "" : ` (the text ends on line ${text.split("\n").length})`;
    throw new Error(`This is not valid JSON: ${error.message}${place}.`);
  }
}

function apiOf(body) {
  const listed = (value) => (Array.isArray(value) ? value : []);
  if (!body.messages) return body.input === undefined ? "/v1/completions" : "/v1/responses";
  const parts = listed(body.messages).flatMap((message) => listed(message?.content));
  const isAnthropic =
    body.system !== undefined ||
    listed(body.tools).some((tool) => tool?.input_schema) ||
    parts.some((part) => ANTHROPIC_PARTS.includes(part?.type));
  return isAnthropic ? "/v1/messages" : "/v1/chat/completions";
}

function showRoute(route, path, policy) {
  const isChosen = (c) => c.worker === route.worker && c.dp_rank === route.dp_rank;
  const { cost } = route.candidates.find(isChosen);
  const ties = route.candidates.filter((c) => c.cost === cost).length;
  const isTie = ties > 1 && ["cost", "load"].includes(route.reason);
  const isInTokens = route.reason !== "load" && POLICIES_IN_TOKENS.includes(policy);
  byId("verdict").textContent = [
    `Read as ${path}.`,
    isTie ? `${ties} workers tie, so chance decides: here ${route.worker}.` : `To ${route.worker}, because ${REASONS[route.reason]}.`,
    `It holds ${percent(route.prefix_hit_rate)} of the ${count(route.prompt_tokens)} prompt tokens.`,
    route.prefill ? `Prefill runs on ${route.prefill.worker}.` : "",
    isInTokens ? "Costs are in tokens of prefill." : "Costs are in the policy's own units.",
  ].join(" ");
  const number = (value) => (value === null ? "∞" : value.toLocaleString("en", { maximumFractionDigits: 2 }));
  const terms = Object.keys(route.candidates[0].terms);
  const columns = [
    ["Worker", (c) => c.worker],
    ["Rank", (c) => c.dp_rank],
    ["Cached tokens", (c) => count(c.cached_tokens)],
    ...terms.map((term, n) => [`${n ? "+ " : ""}${term.replaceAll("_", " ")}`, (c) => number(c.terms[term])]),
    ["= Cost", (c) => number(c.cost)],
  ];
  const cheapestFirst = route.candidates.toSorted((a, b) => a.cost - b.cost || isChosen(b) - isChosen(a));
  fillTable(byId("candidates"), columns, cheapestFirst, targetKey, (c) => (isChosen(c) ? "chosen" : ""));
}

export async function explain(model, policy) {
  const text = byId("request").value;
  try {
    const isBody = LIKE_JSON.test(text);
    const body = isBody ? text : JSON.stringify({ model, messages: [{ role: "user", content: text }] });
    const guessed = apiOf(parse(body));
    const path = (isBody && byId("path").value) || guessed;
    const reply = await fetch(`route?path=${path}`, { method: "POST", body });
    const answer = await reply.json();
    if (!reply.ok) throw new Error(answer.error.message);
    showRoute(answer, path, policy);
  } catch (error) {
    byId("verdict").replaceChildren(element("span", "bad", error.message));
    byId("candidates").replaceChildren();
  }
}
