// How a profile's axes moved, and how the runs under each value ended.

import { Card, Choices, Empty, Loaded } from "../../components/basics.js";
import { ChainPage, Rows, useChosen } from "../../components/chain-page.js";
import { plural } from "../../format.js";
import { changesOf } from "../../live.js";
import { useQuery } from "../../query.js";
import { href } from "../../router.js";
import { html } from "../../ui.js";
import { Change, RunsUnder, changesOfRuns } from "./change.js";
import { ValueChart } from "./chart.js";
import { Policy } from "./policy.js";

function Trajectory({ profile, axis }) {
  const path = ["profiles", profile, "axes", axis];
  const query = useQuery((api) => api.all(path, ["changes"]), path, { on: changesOfRuns, restMs: 2000 });
  const draw = ({ changes, runs_before }) => html`
    <${Card} title=${axis} aside=${html`<span class="muted">${plural(changes.length, "change")}</span>`}>
      <${ValueChart} axis=${axis} changes=${changes.filter((change) => change.field === "value")} />
    <//>
    <${Card} title="Changes, newest first" flush>
      <${Rows} items=${changes.toReversed()} empty="This axis has no history" row=${(change) => html`<${Change} key=${change.seq} change=${change} path=${path} />`} />
      ${
        runs_before?.total > 0 &&
        html`<ol class="rows"><li><strong>Before it had a value</strong><${RunsUnder} path=${path} seq=${0} runs=${runs_before} /></li></ol>`
      }
    <//>
  `;
  return html`<div class="stack"><${Loaded} query=${query}>${draw}<//></div>`;
}

function Profile({ profile, axis, policy }) {
  const read = (api) => Promise.all(["axes", "policies"].map((part) => api.get(["profiles", profile, part])));
  const query = useQuery(read, [profile], { on: changesOf("axes", `profile/${profile}`) });
  const [{ axes = [] } = {}, { policies = [] } = {}] = query.data ?? [];
  const shownAxis = policy ? undefined : (axis ?? axes[0]?.name);
  const shownPolicy = shownAxis ? undefined : (policy ?? policies[0]?.file_name);
  const ofAxis = (name) => href(["axes", profile, name]);
  const ofPolicy = (name) => href(["axes", profile], { policy: name });
  useChosen(!axis && !policy && (shownAxis ? ofAxis(shownAxis) : shownPolicy && ofPolicy(shownPolicy)));
  function draw() {
    if (!shownAxis && !shownPolicy)
      return html`<${Card} flush><${Empty} title="This profile has no history" /><//>`;
    const choices = [
      ...axes.map(({ name, changes }) => ({
        name,
        total: changes,
        link: ofAxis(name),
        current: name === shownAxis,
      })),
      ...policies.map(({ file_name, changes }) => ({
        name: file_name,
        total: changes,
        link: ofPolicy(file_name),
        current: file_name === shownPolicy,
      })),
    ];
    return html`
      <div class="with-menu">
        <${Choices} label="Axes and policies" look="menu" choices=${choices} />
        ${
          shownAxis
            ? html`<${Trajectory} key=${shownAxis} profile=${profile} axis=${shownAxis} />`
            : html`<${Policy} key=${shownPolicy} profile=${profile} name=${shownPolicy} />`
        }
      </div>
    `;
  }
  return html`<${Loaded} query=${query}>${draw}<//>`;
}

export function AxesPage({ id, axis, params }) {
  const hint = html`Record a change with <code>attestream history axis NAME --record</code>.`;
  return html`
    <${ChainPage} title="Axes" section="axes" route="profiles" list="profiles" noun="profile" id=${id} params=${params} hint=${hint}>
      ${(profile) => html`<${Profile} key=${profile} profile=${profile} axis=${axis} policy=${params.get("policy")} />`}
    <//>
  `;
}
