-- Replaces claims with records. For each key, ARGV has "C" | owner (16) | the record's TTL (13 digits),
-- and then the value. Returns 1 if all values are stored, or else says so for each.
--
-- A claim that starts with just those bytes leaves its expiry to the record, which is cheaper than
-- setting one. The caller adds a "!" to rule that out.
-- A missing key, as after a restart, takes the record too: nobody else has claimed it.
local call, find, keys, args = redis.call, string.find, KEYS, ARGV
local olds, stored = call('MGET', unpack(keys)), nil
for i = 1, #keys do
  local old, terms, value = olds[i], args[2 * i - 1], args[2 * i]
  if old and find(old, terms, 1, true) == 1 then
    call('SET', keys[i], value, 'KEEPTTL')
  elseif not old or old:sub(1, 17) == terms:sub(1, 17) then
    call('SET', keys[i], value, 'PX', terms:match('[1-9]%d*', 18))
  elseif old ~= value then
    stored = stored or {}
    stored[i] = 0
  end
end
for i = 1, stored and #keys or 0 do stored[i] = stored[i] or 1 end
return stored or 1
