// What was said, as text, with the tool calls folded between the turns.

import { Loaded, Time } from "../../components/basics.js";
import { Icon } from "../../components/icon.js";
import { Badge } from "../../components/outcome.js";
import { Copy, Field } from "../../components/value.js";
import { brief, count, inWords, isActive } from "../../format.js";
import { useQuery } from "../../query.js";
import { href } from "../../router.js";
import { html, useState } from "../../ui.js";
import { cutShort, itemsOf } from "./turns.js";

const FIRST_MESSAGES = 200;
const MAX_PAGE_MESSAGES = 10_000;
const SHOWN_CHARS = 4000;
const SPEAKERS = { user: "User", assistant: "Assistant" };

/** A page can be short or empty although more follow. */
async function readMessages(api, path, wanted) {
  const messages = [];
  let cursor;
  do {
    const page = await api.get(path, { cursor, limit: Math.min(MAX_PAGE_MESSAGES, wanted - messages.length) });
    messages.push(...page.messages);
    cursor = page.next;
  } while (cursor && messages.length < wanted);
  return { messages, more: Boolean(cursor) };
}

function Prose({ text }) {
  const [whole, setWhole] = useState(false);
  if (whole || text.length <= SHOWN_CHARS) return html`<p class="prose" dir="auto">${text}</p>`;
  return html`
    <p class="prose" dir="auto">${text.slice(0, SHOWN_CHARS).toWellFormed()}…</p>
    <button onClick=${() => setWhole(true)}>Show all ${count(text.length)} characters</button>
  `;
}

function StepLink({ message: { run, step } }) {
  return step && html`<a href=${href(["runs", run, "timeline"], { step })}>Step ${step}</a>`;
}

function Fold({ title, gist, children }) {
  const [open, setOpen] = useState(false);
  return html`
    <details class="folded" onToggle=${(event) => setOpen(event.target.open)}>
      <summary data-row><span class="fold-title">${title}</span>${gist}</summary>
      ${open && html`<div class="stack">${children}</div>`}
    </details>
  `;
}

function Aside({ title, text }) {
  const gist = html`<span class="muted clip">${brief(text)}</span>`;
  return html`<${Fold} title=${title} gist=${gist}><${Prose} text=${text} /><//>`;
}

function Call({ item: { message, call, result }, awaited }) {
  const title = html`<${Icon} name="tool" /><code>${call.name}</code>`;
  const gist = html`
    <span class="muted clip arguments">${brief(inWords(call.arguments), 120)}</span>
    <span class="line returned">
      ${result?.failed && html`<${Badge} label="Failed" tone="bad" icon="cross" />`}
      ${result && !result.failed && html`<${Icon} name="continues" />`}
      ${result ? html`<span class="clip">${brief(inWords(result.data ?? result.text), 120)}</span>` : html`<i class="muted">${awaited ? "No result yet" : "No result was recorded"}</i>`}
    </span>
  `;
  return html`
    <li class="tool-call">
      <${Fold} title=${title} gist=${gist}>
        ${(call.arguments ?? null) !== null && html`<${Field} name="Arguments" value=${call.arguments} />`}
        ${(result?.data || result?.text) && html`<${Field} name=${result.failed ? "Error" : "Result"} value=${result.data ?? result.text} />`}
        <p class="small"><${StepLink} message=${result ?? message} /></p>
      <//>
    </li>
  `;
}

function Said({ message, isAnswer }) {
  const { role, text, reasoning, media = [], truncated } = message;
  if (role === "system") return html`<li><${Aside} title="Instructions" text=${text} /></li>`;
  const warnings = [cutShort(message), truncated && "Only its beginning is here"].filter(Boolean);
  return html`
    <li class="turn ${role} ${isAnswer ? "answer" : ""}">
      <header class="cluster small muted">
        <strong>${isAnswer ? "Answer" : SPEAKERS[role]}</strong>
        <${Time} value=${message.time} /><${StepLink} message=${message} />
        ${text && html`<${Copy} text=${text} />`}
      </header>
      ${reasoning && html`<${Aside} title="Reasoning" text=${reasoning} />`}
      ${text && html`<${Prose} text=${text} />`}
      ${
        media.length + warnings.length > 0 &&
        html`<p class="cluster">
          ${media.map((type) => html`<span class="tag">${type}</span>`)}
          ${warnings.map((label) => html`<${Badge} label=${label} tone="short" icon="warning" />`)}
        </p>`
      }
    </li>
  `;
}

/** Only the last words of a run that completed are called its answer. */
function isAnswer({ message, call }, run) {
  return !call && message.role === "assistant" && !message.tool_calls && run?.stop_reason === "completed";
}

/**
 * The messages at `path`, which are of `runs`. `after(run)` is drawn under the last item of each, and `empty`
 * in place of no messages.
 */
export function Transcript({ path, runs, on, after, empty }) {
  const [wanted, setWanted] = useState(FIRST_MESSAGES);
  const query = useQuery((api) => readMessages(api, path, wanted), [path, wanted], { on, restMs: 500 });
  const runsById = new Map(runs.map((run) => [run.id, run]));

  function draw({ messages, more }) {
    if (messages.length === 0) return empty;
    const items = itemsOf(messages);
    const lastOfRun = new Map(items.map(({ message }, at) => [message.run, at]));
    if (more) lastOfRun.delete(messages.at(-1).run);
    const row = (item, at) => {
      const [run, isLast] = [runsById.get(item.message.run), lastOfRun.get(item.message.run) === at];
      return html`
        ${
          item.call
            ? html`<${Call} item=${item} awaited=${more || (run && isActive(run))} />`
            : html`<${Said} message=${item.message} isAnswer=${isLast && isAnswer(item, run)} />`
        }
        ${isLast && run && after(run)}
      `;
    };
    return html`
      <ol class="transcript">${items.map(row)}</ol>
      ${
        more &&
        html`<footer>
          <span class="muted">These are the first ${count(messages.length)} messages.</span>
          <button disabled=${query.loading} onClick=${() => setWanted(4 * wanted)}>Show more</button>
        </footer>`
      }
    `;
  }
  return html`<${Loaded} query=${query}>${draw}<//>`;
}
