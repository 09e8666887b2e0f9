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

/** For this tab, or with `lasting` for this browser. Null forgets it. A token that other tabs use is left alone. */
export function keepToken(text, lasting) {
  inStorage((kept, forTheTab) => {
    for (const storage of [kept, forTheTab]) if (storage.getItem(KEY) === token) storage.removeItem(KEY);
    if (text) (lasting ? kept : forTheTab).setItem(KEY, text);
  });
  token = text;
}

/** `why` is the gateway's refusal, or nothing if the person asked. */
export function signOut(why) {
  keepToken(null);
  listeners.forEach((listener) => listener(why));
}

// Signing out in one tab signs out the others that share the kept token. If another token is kept in its
// place, they go on with theirs.
addEventListener("storage", ({ key, oldValue, newValue }) => {
  if (key !== KEY || !token || oldValue !== token) return;
  if (newValue === null) signOut();
  else keepToken(token, false);
});

/** Returns a function that stops listening. */
export function onSignOut(listener) {
  listeners.add(listener);
  return () => listeners.delete(listener);
}
