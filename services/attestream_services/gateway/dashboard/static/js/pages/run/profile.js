// The profile as the run saw it when it started.

import { Callout, Card, Empty, Facts, Loaded } from "../../components/basics.js";
import { Field } from "../../components/value.js";
import { useQuery } from "../../query.js";
import { href } from "../../router.js";
import { html } from "../../ui.js";

function Profile({ run }) {
  const query = useQuery((api) => api.get(["profiles", run.profile], { run: run.id }), [run.id]);
  const [pin, later] = [run.profile_at_start, run.profile_at_stop];
  const axis = ({ name, value, confidence }) => [
    html`<a href=${href(["axes", run.profile, name])}>${name}</a>`,
    html`<bdi>${value ?? "No value"}</bdi> ${confidence && html`<span class="tag">confidence: ${confidence}</span>`}`,
  ];
  const policy = ({ file_name, section, content }) =>
    content && html`<${Field} name="${file_name} › ${section}" value=${content} />`;
  const draw = ({ axes, policies }) =>
    html`<div class="long-names"><${Facts} facts=${axes.map(axis)} /></div>${policies.map(policy)}`;
  const pinned = html`<span class="muted" title=${pin.hash}>Pinned at entry ${pin.seq}</span>`;
  return html`
    <${Card} title="Profile “${run.profile}” at the run’s start" aside=${pinned}>
      ${later && later.seq !== pin.seq && html`<${Callout} tone="short">The profile changed while the run was going: it stopped under entry ${later.seq}.<//>`}
      <${Loaded} query=${query}>${draw}<//>
    <//>
  `;
}

export function ProfileTab({ run }) {
  if (run.profile_at_start?.seq) return html`<${Profile} run=${run} />`;
  const title = run.profile
    ? `Profile “${run.profile}” had no history when the run started`
    : "The run names no profile";
  return html`<${Card} flush><${Empty} title=${title} /><//>`;
}
