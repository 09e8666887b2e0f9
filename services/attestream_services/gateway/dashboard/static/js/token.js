// The token that requests carry. It is never in a URL or a cookie, so no link and no other site can use it.

const KEY = "attestream.token";
const listeners = new Set();
let token = inStorage((kept, forTheTab) => forTheTab.getItem(KEY) ?? kept.getItem(KEY));

/** Where storage is blocked, a token lasts until the page is loaded again. */
function inStorage(use) {
  try {
    return use(localStorage, sessionStorage);
  } catch {
    return null;
  }
}

export const currentToken = () => token;

/** For this tab, or with `lasting` for this browser. Null forgets it. */
export function keepToken(text, lasting) {
  token = text;
  inStorage((kept, forTheTab) => {
    for (const storage of [kept, forTheTab]) storage.removeItem(KEY);
    if (text) (lasting ? kept : forTheTab).setItem(KEY, text);
  });
}

/** `why` is the gateway's refusal, or nothing if the person asked. */
export function signOut(why) {
  keepToken(null);
  listeners.forEach((listener) => listener(why));
}

// Signing out in one tab signs out the others that share the kept token.
addEventListener("storage", ({ key, oldValue, newValue }) => {
  if (key === KEY && oldValue === token && newValue === null) signOut();
});

/** Returns a function that stops listening. */
export function onSignOut(listener) {
  listeners.add(listener);
  return () => listeners.delete(listener);
}
