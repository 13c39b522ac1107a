-- Replaces claims with records. For each key, ARGV has "C" | owner (16) | the record's TTL (13 digits),
-- and then the value. Returns 1 if all values are stored, or else says so for each.
--
-- It swaps the value in, and puts back what was not this owner's claim. A script is atomic, so nobody
-- sees that, and the usual case takes one call.
-- A claim that starts with just those bytes leaves its expiry to the record, which is cheaper than
-- setting one. The caller adds a "!" to rule that out.
-- A missing key, as after a restart, takes the record too: nobody else has claimed it. So does a key
-- of another type.
local try, find, keys, args, stored = redis.pcall, string.find, KEYS, ARGV, nil
for i = 1, #keys do
  local key, terms, value = keys[i], args[2 * i - 1], args[2 * i]
  local old, is_swapped = try('SET', key, value, 'KEEPTTL', 'GET'), true
  -- A server that refuses writes can still say that the record is there, or that the claim is lost.
  if old and old.err then old, is_swapped = redis.call('MGET', key)[1], false end
  if not (is_swapped and old and find(old, terms, 1, true) == 1) then
    if not old or old:sub(1, 17) == terms:sub(1, 17) then
      if not is_swapped then redis.call('SET', key, value) end
      redis.call('PEXPIRE', key, terms:match('[1-9]%d*', 18))
    elseif old ~= value then
      if is_swapped then redis.call('SET', key, old, 'KEEPTTL') end
      stored = stored or {}
      stored[i] = 0
    end
  end
end
for i = 1, stored and #keys or 0 do stored[i] = stored[i] or 1 end
return stored or 1
