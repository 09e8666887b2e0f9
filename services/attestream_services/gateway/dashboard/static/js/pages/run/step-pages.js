// A long run's steps, by the number of their page.

export const PAGE_STEPS = 200;
const MAX_SKIPPED_STEPS = 10_000;

/** A cursor only leads forward, so each one that was learnt is kept, by the number of steps before it. */
export function stepReader(id) {
  const cursors = new Map([[0, null]]);
  async function readFrom(api, skip, limit) {
    const { steps, next } = await api.get(["runs", id, "steps"], { cursor: cursors.get(skip), limit });
    if (next) cursors.set(skip + steps.length, next);
    return { steps, more: Boolean(next) };
  }
  return async (api, page) => {
    const [first, end, shown] = [(page - 1) * PAGE_STEPS, page * PAGE_STEPS, []];
    let at = Math.max(...[...cursors.keys()].filter((skip) => skip <= first));
    while (at < end) {
      const { steps, more } = await readFrom(
        api,
        at,
        at < first ? Math.min(first - at, MAX_SKIPPED_STEPS) : end - at,
      );
      if (at >= first) shown.push(...steps);
      at = more ? at + steps.length : end;
    }
    // The first step of the next page says where this one ends in time.
    const following = cursors.has(end) ? (await readFrom(api, end, 1)).steps[0] : undefined;
    return { steps: shown, following };
  };
}
