// What must be kept, and what must go. The address names a run, labels or a chain for both.

import { Card, Empty, Heading } from "../../components/basics.js";
import { useMayAct } from "../../session.js";
import { html } from "../../ui.js";
import { Erasure } from "./erasure.js";
import { Holds } from "./holds.js";

export function PrivacyPage({ params }) {
  const forOperators = html`
    <${Card} title="Erase content" flush><${Empty} title="Erasure needs an operator’s token" /><//>
  `;
  return html`
    <${Heading} title="Privacy" />
    <div class="split">
      ${useMayAct() ? html`<${Erasure} params=${params} />` : forOperators}
      <${Holds} params=${params} />
    </div>
  `;
}
