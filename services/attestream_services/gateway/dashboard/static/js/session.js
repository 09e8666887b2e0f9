// Who is looking: nobody in particular, unless the gateway asks for tokens.

import { whoami } from "./api.js";
import { Callout, Card, Problem } from "./components/basics.js";
import { useAction, useTitle } from "./hooks.js";
import { belongTo } from "./preferences.js";
import { currentToken, keepToken, onSignOut } from "./token.js";
import { createContext, html, useContext, useEffect, useLayoutEffect, useRef, useState } from "./ui.js";

const RETRY_MS = 1000;
const Identity = createContext();

/** `{auth, id, role, namespace}`, where only `auth` is there on a gateway without tokens. */
export const useIdentity = () => useContext(Identity);

/** Only to spare a reader buttons that would be refused. It is the ledger that refuses. */
export const useMayAct = () => useIdentity().role !== "reader";

/** The one namespace that the token is for, if it is for just one. */
export const ownNamespace = ({ namespace }) => (namespace === "*" ? undefined : namespace);

function SignIn({ why, onSignedIn }) {
  useTitle("Sign in");
  const [input, lasting] = [useRef(), useRef()];
  useLayoutEffect(() => input.current.focus(), []);
  const { start, busy, error } = useAction(async () => {
    const token = input.current.value.trim();
    if (!/^[!-~]+$/.test(token)) throw new Error("that is not a token; a token begins with ats_");
    const identity = await whoami(token);
    if (identity.role === "producer")
      throw new Error(
        "that is a producer’s token, which records and cannot browse; use a reader’s or an operator’s",
      );
    keepToken(token, lasting.current.checked);
    onSignedIn(identity);
  });
  function submit(event) {
    event.preventDefault();
    start();
  }
  return html`
    <${Card}>
      <h1>Sign in</h1>
      <form class="stack" onSubmit=${submit}>
        <label>Access token<input ref=${input} type="password" required autocomplete="off" placeholder="ats_…" /></label>
        <label class="line"><input ref=${lasting} type="checkbox" />Stay signed in on this browser</label>
        ${!isSecureContext && html`<${Callout} tone="short">This page is not on HTTPS, so the network can read the token.<//>`}
        <${Problem} error=${error ?? why} />
        <button class="primary" disabled=${busy}>Sign in</button>
      </form>
      <p class="muted small">An admin makes one with <code>attestream token create</code>.</p>
    <//>
  `;
}

/** Draws its children once the gateway has said who is asking. */
export function Session({ children }) {
  const [{ identity, signedOut, why }, setState] = useState({});
  useEffect(() => {
    async function ask() {
      try {
        setState({ identity: await whoami(currentToken()) });
      } catch (error) {
        const signedOut = error.code === "unauthenticated";
        setState({ signedOut, why: signedOut && !currentToken() ? null : error });
        if (signedOut) keepToken(null);
        else setTimeout(ask, RETRY_MS);
      }
    }
    ask();
    return onSignOut((why) => setState((last) => (last.signedOut ? last : { signedOut: true, why })));
  }, []);

  if (identity || signedOut) belongTo(identity?.id);
  if (identity) return html`<${Identity.Provider} value=${identity}>${children}<//>`;
  if (!signedOut && !why) return null;
  return html`
    <main class="stack door">
      <p class="brand"><img src="dashboard/icon.svg" alt="" />attestream</p>
      ${signedOut ? html`<${SignIn} why=${why} onSignedIn=${(identity) => setState({ identity })} />` : html`<${Problem} error=${why} />`}
    </main>
  `;
}
