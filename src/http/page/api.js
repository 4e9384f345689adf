// Asking the relay. Every failure comes out in plain words.

export class NeedsToken extends Error {}

const PATIENCE = 60e3;

/** With a body it is a POST, which is waited for as long as it takes. */
export async function request(path, { body, patience = PATIENCE } = {}) {
  const token = sessionStorage.getItem("token");
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  const options = body ? { method: "POST", body: JSON.stringify(body) } : { signal: AbortSignal.timeout(patience) };
  const response = await fetch(`api/v1/${path}`, { headers, ...options }).catch(unanswered);
  if (response.status === 401) throw new NeedsToken("The token is missing or wrong.");
  if (response.ok) return response;
  const { error } = await response.json().catch(() => ({}));
  throw new Error(error ?? `The relay is not answering; something in front of it says HTTP ${response.status}.`);
}

export const ask = async (path, options) => (await request(path, options)).json().catch(unanswered);

function unanswered() {
  throw new Error("The relay is not answering.");
}
