-- For each key, ARGV has "C" and the owner, the value that replaces that claim, and its TTL in
-- milliseconds. Returns for each whether the value is stored.
-- A missing key, as after a restart, takes it too: nobody else has claimed it.
local call, sub, keys, args = redis.call, string.sub, KEYS, ARGV
local values = call('MGET', unpack(keys))
for i = 1, #keys do
  local value, at = values[i], 3 * i
  if not value or sub(value, 1, 17) == args[at - 2] then
    call('SET', keys[i], args[at - 1], 'PX', args[at])
    values[i] = 1
  else
    values[i] = value == args[at - 1] and 1 or 0
  end
end
return values
