-- A value is "R" and a record; or "L", the owner and the size of a large record, whose bytes are under
-- the key with ":" and the owner in hex; or a claim:
--   "C" | owner (16) | the trace's TTL (13 digits) | an earlier trace's expiry (13 digits) | trace
-- A claim's key lives for its lease plus the trace's TTL, so the lease has ended when no more than
-- that TTL is left. Times are milliseconds. An owner of zeros is nobody.
local key, action, owner, lease, ttl = KEYS[1], ARGV[1], ARGV[2], ARGV[3], ARGV[4]
local nobody, value = string.rep('\0', 16), redis.pcall('GET', key)
if type(value) == 'table' then return action == 'remove' and redis.call('DEL', key) or value end
local is_claim = value and value:sub(1, 1) == 'C'
local holder = is_claim and value:sub(2, 17)

local function is_held()
  return is_claim and holder ~= nobody and redis.call('PTTL', key) > tonumber(value:sub(18, 30))
end
local function write(new_owner, earlier_expiry, trace, unit, expiry)
  local claim = 'C' .. new_owner .. string.format('%013.0f%013.0f', ttl, earlier_expiry) .. trace
  redis.call('SET', key, claim, unit, string.format('%.0f', expiry))
  return claim
end

if action == 'take' then
  if not value then return write(owner, 0, ARGV[5], 'PX', lease + ttl) end
  if holder == owner then redis.call('PEXPIRE', key, string.format('%.0f', lease + ttl)) end
  if not is_claim or holder == owner or is_held() then return value end
  return write(owner, redis.call('PEXPIRETIME', key), value:sub(44), 'PX', lease + ttl)
elseif action == 'peek' then
  return value and (is_held() and 'H' .. value:sub(2) or value)
elseif action == 'remove' then
  local ok, held = pcall(is_held)
  return ok and held and 0 or redis.call('DEL', key)
elseif holder ~= owner then
  return 0
elseif action == 'renew' then
  redis.call('PEXPIRE', key, string.format('%.0f', lease + ttl))
elseif action == 'checkpoint' then
  if #ARGV[5] >= #value - 43 then redis.call('SET', key, value:sub(1, 43) .. ARGV[5], 'KEEPTTL') end
elseif action == 'abandon' then
  write(nobody, 0, value:sub(44), 'PX', ttl)
elseif tonumber(value:sub(31, 43)) > 0 then
  write(nobody, 0, value:sub(44), 'PXAT', value:sub(31, 43))
else
  redis.call('DEL', key)
end
return 1
