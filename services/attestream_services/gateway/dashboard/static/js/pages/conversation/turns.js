// Messages as what is drawn: things that were said, and tool calls that each hold their result.

/** Each item is `{message}`, or `{message, call, result}` for a call. One half of a call may be missing. */
export function itemsOf(messages) {
  const [items, unanswered] = [[], []];
  for (const message of messages) {
    if (message.role === "tool") {
      const at = askedAt(unanswered, message);
      if (at < 0) items.push({ message, call: { name: message.name ?? "tool" }, result: message });
      else unanswered.splice(at, 1)[0].result = message;
      continue;
    }
    const calls = (message.tool_calls ?? []).map((call) => ({ message, call }));
    if (message.text || message.reasoning || message.media || calls.length === 0) items.push({ message });
    items.push(...calls);
    unanswered.push(...calls);
  }
  return items;
}

/** Ids may come again in a later reply. Calls without one are answered in their order. */
function askedAt(unanswered, { tool_call_id: id, name }) {
  const at = id ? unanswered.findLastIndex(({ call }) => call.id === id) : -1;
  return at < 0 ? unanswered.findIndex(({ call }) => !call.id && call.name === name) : at;
}

const SHORT_ENDINGS = {
  "Cut off at the token limit": /^(length|max_tokens|max_output_tokens|incomplete)$/i,
  "Stopped by a content filter": /^(content.filter(ed)?|safety|refusal|guardrail_intervened)$/i,
};

/** Why a reply is not whole, if its provider said so. */
export const cutShort = ({ finish_reason: reason = "" }) =>
  Object.keys(SHORT_ENDINGS).find((words) => SHORT_ENDINGS[words].test(reason));
