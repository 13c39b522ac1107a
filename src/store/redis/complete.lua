-- Replaces claims with records. For each key, ARGV has "C" | owner (16) | the record's TTL (13 digits),
-- and then the value. Returns 1 if all values are stored, or else says so for each.
--
-- A claim that starts with just those bytes leaves its expiry to the record, which is cheaper than
-- setting one. The caller adds a byte to rule that out. Nobody sees the value that is put back, since
-- a script is atomic. A missing key, as after a restart, takes the record: nobody else has claimed it.
local call, try, sub, type, keys, args = redis.call, redis.pcall, string.sub, type, KEYS, ARGV
local function ttl(terms) return string.format('%.0f', sub(terms, 18, 30)) end
local stored
for i = 1, #keys do
  local key, terms, value = keys[i], args[2 * i - 1], args[2 * i]
  local old = try('SET', key, value, 'KEEPTTL', 'GET')
  if type(old) ~= 'string' then
    call('SET', key, value, 'PX', ttl(terms))
  elseif sub(old, 1, 30) ~= terms and old ~= value then
    if sub(old, 1, 17) == sub(terms, 1, 17) then
      call('PEXPIRE', key, ttl(terms))
    else
      call('SET', key, old, 'KEEPTTL')
      stored = stored or {}
      stored[i] = 0
    end
  end
end
for i = 1, stored and #keys or 0 do stored[i] = stored[i] or 1 end
return stored or 1
